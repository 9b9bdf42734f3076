"""Records, metrics, explanations and the dashboard. Nothing here decides anything."""
