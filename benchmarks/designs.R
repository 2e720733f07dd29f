# Usage: Rscript designs.R COHORT.csv CONTROLS. Times Epi::ccwc, and prints JSON.
arguments <- commandArgs(trailingOnly = TRUE)
cohort <- read.csv(arguments[1])
invisible(loadNamespace("Epi"))
set.seed(0)
time <- system.time(sets <- Epi::ccwc(
  entry = entry, exit = exit, fail = died, controls = as.integer(arguments[2]),
  match = sex, include = x, data = cohort, silent = TRUE
))
cat(sprintf('\n{"seconds": %f, "rows": %d}\n', time[["elapsed"]], nrow(sets)))
