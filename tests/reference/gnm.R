# Writes gnm.json, from days.csv. Run it here: Rscript gnm.R. Needs gnm, survival and jsonlite.
suppressMessages({
  library(gnm)
  library(survival)
})
days <- read.csv("days.csv")
fit <- function(formula) gnm(formula, eliminate = factor(set), family = quasipoisson, data = days, tolerance = 1e-12)
full <- fit(y ~ x + z)
table <- anova(fit(y ~ x), full, test = "F")

# Clusters that cut across the strata.
d <- read.csv("one_to_m.csv")
crossed <- coxph(Surv(rep(1, nrow(d)), y) ~ x + z + strata(set), d, cluster = round(10 * age), ties = "breslow", eps = 1e-11)
jsonlite::write_json(list(
  pvalues = unname(summary(full)$coefficients[, 4]), deviance = deviance(full),
  residuals = unname(residuals(full, "deviance")),
  anova = c(table$F[2], table$`Pr(>F)`[2], df.residual(full)), crossed = sqrt(diag(crossed$var))
), "gnm.json", digits = 11, auto_unbox = TRUE)
