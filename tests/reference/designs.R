# Writes designs.json, from examples/flchain.csv. Run it here: Rscript designs.R.
# Needs survival and jsonlite.
library(survival)
d <- read.csv("../../examples/flchain.csv")
d <- d[seq(1, nrow(d), by = 16), ]
# Whole years, so that many deaths are tied, with each other and with entries.
d$years <- d$futime %/% 365
d$exit <- d$age + d$years + 1
estimates <- function(formula) {
  fit <- coxph(formula, d, ties = "exact", eps = 1e-11, toler.chol = 1e-13)
  list(params = unname(coef(fit)), bse = sqrt(diag(fit$var)), llf = fit$loglik[2])
}
jsonlite::write_json(list(
  late_entry = estimates(Surv(age, exit, death) ~ kappa + lambda + strata(sex)),
  from_the_outset = estimates(Surv(futime, death) ~ kappa + lambda)
), "designs.json", digits = 11, auto_unbox = TRUE)
