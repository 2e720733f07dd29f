# Writes spaces.csv and spaces.json: what model.matrix spans, for a generated family of formulas.
# Run it here: Rscript spaces.R. Needs the packages survival and jsonlite.
suppressMessages({
  library(survival)
  library(splines)
})
set.seed(20270104)
n <- 900
d <- data.frame(
  set = rep(1:300, each = 3), y = rep(c(1, 0, 0), 300), x = round(rnorm(n), 2), z = round(rexp(n), 2),
  b = runif(n) < 0.5, text = sample(c("p", "q", "r"), n, TRUE), g = sample(c("low", "high"), n, TRUE)
)
d$gappy <- ifelse(runif(n) < 0.2, NA, round(runif(n), 2))
write.csv(d, "spaces.csv", row.names = FALSE, quote = FALSE)
d$g <- factor(d$g, c("low", "high"))

describe <- function(X) {
  fit <- clogit(d$y ~ X + strata(d$set), control = coxph.control(eps = 1e-11, toler.chol = 1e-12))
  c(sum(!is.na(coef(fit))), fit$loglik[2])
}
variables <- c("x", "z", "b", "text", "g", "I(z > 1)")
product <- function() paste(sample(variables, sample(3, 1)), collapse = sample(c(":", ":", "*", "/"), 1))
formulas <- unique(replicate(160, paste(replicate(sample(3, 1), product()), collapse = " + ")))
family <- lapply(formulas, function(right) {
  frame <- model.frame(reformulate(right), d)
  indicators <- lapply(Filter(Negate(is.numeric), frame), function(v) contrasts(factor(v), FALSE))
  own <- describe(model.matrix(reformulate(right), frame))
  # With an indicator for every level, whatever terms come earlier.
  full <- describe(model.matrix(reformulate(right), frame, if (length(indicators)) indicators))
  list(right = right, own = own, full = full)
})

# Knots and means come from all the rows, not from the complete ones in the subset.
fit <- clogit(y ~ ns(z, df = 3) + scale(x) + gappy + strata(set), d, subset = set > 60)
jsonlite::write_json(list(family = family, subset = unname(coef(fit))), "spaces.json", digits = 11, auto_unbox = TRUE)
