"""tg.compile: watch a function run, and skip its Python from then on if that is safe."""
