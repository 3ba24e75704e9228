"""tg.compile: trace a function once, then replay it as one program."""
