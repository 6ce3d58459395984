"""The front doors, and the choice of where each request runs."""
