"""Settles unknown outcomes by looking them up in the backend.

Every gateway does this, and there is no leader. A field in each record says when it may next be looked up.
"""

from gateway.reconcile.sweep import Reconciler

__all__ = ["Reconciler"]
