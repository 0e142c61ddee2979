"""Recipes, and how they become a task, a datamodule and a Trainer."""
