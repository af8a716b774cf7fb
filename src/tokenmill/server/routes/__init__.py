"""The routes that have a file of their own. `server/app.py` has the rest."""
