"""Measuring an app on cases, comparing two apps, and turning real runs into cases."""

from callboard.evaluation.app import App
from callboard.evaluation.replay import record
from callboard.evaluation.report import Attempt, Comparison, Report
from callboard.evaluation.running import compare, evaluate

__all__ = ["App", "Attempt", "Comparison", "Report", "compare", "evaluate", "record"]
