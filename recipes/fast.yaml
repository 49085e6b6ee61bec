# A low loss in far fewer steps. docs/fast-recipe.md has the measurements and their limits.
#   fastbert pretrain --recipe fast --model SIZE --steps N --data CORPUS --output RUN
# With this line a copy given to --config is this recipe too, whose saved model has the usual dropout.
recipe: fast
init: neighbours
dropout: 0.0
mask_rate: 0.4
beta2: 0.98
# By --model.
lr:
  tiny: 3.0e-3
  mini: 1.5e-3
  small: 7.0e-4
  medium: 6.0e-4
  base: 4.0e-4
  large: 2.0e-4
