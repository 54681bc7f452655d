"""`drl solve` and `drl show`: values and best actions as tables and pictures."""
