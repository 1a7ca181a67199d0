"""A closed-loop control task with changing physics, admitted on live episodes."""
