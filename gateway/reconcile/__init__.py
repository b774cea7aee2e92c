"""Settles unknown outcomes by asking the backend. Every gateway does so, with no leader: they take turns by record."""

from gateway.reconcile.sweep import Reconciler

__all__ = ["Reconciler"]
