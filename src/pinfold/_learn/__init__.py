"""Observers of a run, in the supervisor's process: the learner and the audit log."""

from pinfold._learn.audit import AuditLog
from pinfold._learn.learner import Learner

__all__ = ["AuditLog", "Learner"]
