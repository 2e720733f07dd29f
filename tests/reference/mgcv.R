# Run in this folder. Writes smooths.csv, and mgcv's curves for it to mgcv.json.
library(mgcv)
set.seed(1)
d <- data.frame(set = rep(1:400, each = 5), x = round(rgamma(2000, 4, 2), 3), z = round(runif(2000), 3))
d$g <- factor(sample(c("a", "b"), 2000, TRUE))
utility <- with(d, sin(2 * x) + ifelse(g == "a", 6 * (z - 0.5)^2, -z) - log(rexp(2000)))
d$y <- as.integer(utility == ave(utility, d$set, FUN = max))
write.csv(d, "smooths.csv", row.names = FALSE, quote = FALSE)

d$time <- 1
# The same space of curves as ours: natural cubic splines with knots at the rows' deciles.
fit <- gam(
  cbind(time, set) ~ s(x, bs = "cr", k = 11) + g + s(z, by = g, bs = "cr", k = 11),
  family = cox.ph, weights = y, data = d, knots = lapply(d[c("x", "z")], quantile, 0:10 / 10)
)
curve <- function(new) {
  rows <- predict(fit, new, type = "lpmatrix")
  rows <- sweep(rows[-1, ], 2, rows[1, ])
  error <- function(V) sqrt(rowSums(rows %*% V * rows))
  # Vp takes the smoothness as known, and Vc allows for its choice to the second order.
  list(estimate = c(rows %*% coef(fit)), known = error(fit$Vp), chosen = error(fit$Vc))
}
z <- c(0.5, 0.05, 0.25, 0.75, 0.95)
jsonlite::write_json(digits = 8, path = "mgcv.json", list(
  x = curve(data.frame(x = c(1.8, 0.5, 1, 2.5, 3, 4), z = 0, g = "a")),
  a = curve(data.frame(x = 1, z, g = "a")),
  b = curve(data.frame(x = 1, z, g = "b")),
  edf = summary(fit)$edf
))
