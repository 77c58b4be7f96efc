import atexit
import gc

# Importing torch and transformers makes millions of objects. Walking them again and again takes a third of a start.
gc.set_threshold(200_000, 50, 100)
atexit.register(gc.freeze)
