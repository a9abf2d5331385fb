# A conf/config.yaml in the working directory takes this file's place. Start it the same way.
defaults:
  - runner_base
