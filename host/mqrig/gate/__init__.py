"""Decides whether a result passes: against budgets, or against an earlier result."""
