"""Classifiers of text and of images from transformers."""
