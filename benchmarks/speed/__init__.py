"""Speed and memory measurements. Each module is a topic, whose ``TABLES`` return Markdown."""
