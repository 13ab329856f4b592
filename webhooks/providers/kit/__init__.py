"""The parts that providers share."""
