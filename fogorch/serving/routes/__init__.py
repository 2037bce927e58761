"""The routes of `fogorch serve`."""
