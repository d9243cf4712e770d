"""The alert rules. Each reads stored state, writes nothing, and returns an `episodes.RuleResult`."""
