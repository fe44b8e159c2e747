"""These modules bring what earlier releases stored into today's formats. No other code knows an old format."""
