"""Traffic. A request flows one way: listen, match, identify, claim, send, record, reply, report."""
