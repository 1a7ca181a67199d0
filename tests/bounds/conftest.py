from tests.store.conftest import home as home
