"""llama.cpp's file format. It runs in a subprocess, since it imports torch."""
