"""The steps of each action. The files that are named after an action show them from top to bottom."""
