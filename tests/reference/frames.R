# Writes the R data files that tests/cli reads. Run it in this directory.
# The pairs have an odds ratio of 3 for x, and each other column is x in another R type.
library(bit64)
x <- c(rep(c(1, 0), 6), rep(c(0, 1), 2), 1, NA)
pairs <- tibble::tibble(
  set = as.integer64(2)^60 + rep(1:9, each = 2),
  case = rep(c(TRUE, FALSE), 9),
  x = x,
  count = as.integer(x),
  flag = x == 1,
  level = factor(x, 0:1, c("low", "high")),
  rank = factor(x, 0:1, c("none", "all"), ordered = TRUE),
  word = c("café", "thé")[x + 1],
  day = as.Date("2020-02-28") + x,
  iday = data.table::as.IDate(day),
  time = as.POSIXct("2020-02-28 00:30", tz = "Asia/Tokyo") + 86400 * x,
  gap = day - as.Date("2020-02-28"),
  centred = scale(x, scale = FALSE),
  both = cbind(a = x, b = 2 * x),
  labelled = haven::labelled_spss(ifelse(is.na(x), -9, x), c(yes = 1), na_values = -9),
  notes = as.list(x)
)
saveRDS(pairs, "pairs.rds")
codebook <- data.frame(variable = c("set", "case"))
pilot <- data.table::data.table(set = c(1, 1), case = c(1, 0), x = c(1, 0))
helper <- function(a) a + 1
save(pairs, pilot, codebook, helper, file = "pairs.RData")
