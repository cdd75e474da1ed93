"""`perdure demo`: a worker is killed just after it files a ticket, and one ticket is filed. Private."""
