format_version: 1
name: script
summary: "Run your own trainer: toolkit recipe script [FLAGS] -- train.py ARGS"
