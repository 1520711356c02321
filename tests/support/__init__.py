"""The builders, oracles and stand-ins that several test files share."""
