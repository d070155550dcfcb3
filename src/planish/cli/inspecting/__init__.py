"""For `planish inspect`: what can be said of a model or an engine, and the page that shows it."""
