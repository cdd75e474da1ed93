"""AG-UI. A request is planned as a stretch of the event log, and that stretch is translated."""
