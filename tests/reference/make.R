# Writes the data and the R results in this folder. Run it here: Rscript make.R
# Needs the packages survival, glmnet and jsonlite.
suppressMessages({
  library(survival)
  library(splines)
})
set.seed(20270102)

study <- function(name, sizes, cases) {
  set <- rep(seq_along(sizes), sizes)
  n <- length(set)
  d <- data.frame(
    set, x = round(rnorm(n), 3), z = rbinom(n, 1, 0.4), age = round(runif(n, 20, 70), 1),
    group = sample(c("a", "b", "c"), n, TRUE), w = sample(1:9, n, TRUE),
    site = (set - 1) %/% 5, weight = rep(round(runif(length(sizes), 0.5, 3), 2), sizes)
  )
  utility <- 0.7 * d$x - 0.5 * d$z + 0.4 * (d$group == "c") + rlogis(n)
  d$y <- as.integer(ave(-utility, set, FUN = rank) <= rep(cases, sizes))
  d <- d[sample(n), ]
  write.csv(d, paste0(name, ".csv"), row.names = FALSE, quote = FALSE)
  d
}
sizes <- sample(2:14, 60, TRUE)
studies <- list(
  pairs = study("pairs", rep(2, 120), rep(1, 120)),
  one_to_m = study("one_to_m", sample(2:7, 80, TRUE), rep(1, 80)),
  m_to_n = study("m_to_n", sizes, sapply(sizes, function(n) sample(n - 1, 1))),
  large = study("large", c(90, 150, 210), c(20, 110, 50))
)

tight <- coxph.control(eps = 1e-13, toler.chol = 1e-14, iter.max = 50)
describe <- function(fit) list(
  params = unname(coef(fit)), bse = sqrt(diag(fit$var)), llnull = fit$loglik[1],
  llf = fit$loglik[2], wald = unname(fit$wald.test), score = fit$score
)
formulas <- c(
  "y ~ x + z + age + strata(set)",
  "y ~ x * group + factor(z) + strata(set)",
  "y ~ x + ns(age, df = 3) + offset(log(w)) + strata(set)",
  "y ~ x + age + strata(set, z)"
)
fits <- lapply(studies, function(d) {
  sapply(formulas, function(f) describe(clogit(as.formula(f), d, control = tight)), simplify = FALSE)
})

# With one case per set, Breslow's likelihood is the exact one, and R gives more for it.
d <- studies$one_to_m
breslow <- function(...) coxph(Surv(rep(1, nrow(d)), y) ~ x + z + strata(set), d, ties = "breslow", control = tight, ...)
plain <- breslow()
one_case <- list(
  robust = describe(breslow(cluster = d$set)),
  clustered = describe(breslow(cluster = d$site)),
  weighted = describe(breslow(weights = d$weight, cluster = d$set)),
  expected = unname(predict(plain, type = "expected")),
  scores = unname(rowsum(residuals(plain, "score"), d$set)),
  concordance = unname(plain$concordance["concordance"])
)

# Event counts: a Poisson model with a parameter for each stratum has the same slopes.
days <- data.frame(set = rep(1:40, each = 5), x = round(rnorm(200), 3), z = rbinom(200, 1, 0.5))
days$y <- rnbinom(200, size = 4, mu = exp(1.2 + 0.3 * days$x + rep(rnorm(40, sd = 0.3), each = 5)))
write.csv(days, "days.csv", row.names = FALSE)
poisson <- summary(glm(y ~ x + z + factor(set), quasipoisson, days, control = list(epsilon = 1e-14)))
counts <- list(
  params = unname(poisson$coefficients[2:3, 1]), bse = unname(poisson$coefficients[2:3, 2]),
  dispersion = poisson$dispersion
)

# Exact tests. Each table is exposed cases, exposed controls, unexposed cases, unexposed controls.
tables <- list(c(3, 1, 1, 4), c(2, 2, 0, 5), c(4, 3, 2, 6), c(1, 0, 2, 2), c(5, 2, 3, 3))
sides <- c("two.sided", "less", "greater")
pvalues <- function(test) sapply(sides, function(side) test(side)$p.value, simplify = FALSE)
exact <- list(
  tables = tables,
  mantelhaen = pvalues(function(side) {
    mantelhaen.test(array(unlist(tables), c(2, 2, 5)), exact = TRUE, alternative = side)
  }),
  fisher = pvalues(function(side) fisher.test(matrix(c(12, 5, 7, 19), 2), alternative = side)),
  binom = pvalues(function(side) binom.test(14, 19, alternative = side))
)

# The score test of z, at the fit without it.
screen <- lapply(studies[c("one_to_m", "m_to_n")], function(d) {
  null <- coef(clogit(y ~ x + age + strata(set), d, control = tight))
  clogit(y ~ x + age + z + strata(set), d, init = c(null, 0), iter.max = 0)$score
})

results <- list(fits = fits, one_case = one_case, counts = counts, exact = exact, screen = screen)

# A penalized path: glmnet's stratified Cox model on one-case data.
wide <- data.frame(set = rep(1:60, each = 4), round(matrix(rnorm(240 * 12), 240), 3))
wide$y <- as.integer(ave(wide$X2 - wide$X1 + log(rexp(240)), wide$set, FUN = rank) == 1)
write.csv(wide, "wide.csv", row.names = FALSE)
lambda <- c(0.1, 0.05, 0.02, 0.005)
results$glmnet <- list(lambda = lambda)
for (mix in c(1, 0.5)) {
  path <- glmnet::glmnet(
    as.matrix(wide[2:13]), glmnet::stratifySurv(Surv(rep(1, 240), wide$y), wide$set), family = "cox",
    alpha = mix, lambda = lambda, standardize = FALSE, cox.ties = "breslow", control = list(thresh = 1e-14)
  )
  results$glmnet[[as.character(mix)]] <- unname(t(as.matrix(path$beta)))
}
results$versions <- lapply(c(survival = "survival", glmnet = "glmnet"), function(p) as.character(packageVersion(p)))
jsonlite::write_json(results, "r.json", digits = NA, auto_unbox = TRUE)
