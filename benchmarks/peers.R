# Usage: Rscript peers.R JOB FOLDER. Times one R job on the data that peers.py wrote, and prints JSON.
arguments <- commandArgs(trailingOnly = TRUE)
job <- arguments[1]
read <- function(name) {
  path <- file.path(arguments[2], paste0(name, ".bin"))
  readBin(path, "double", file.size(path) / 8)
}
suppressMessages(library(survival))
y <- read("y")
set <- as.integer(read("strata")) + 1L
X <- matrix(read("X"), nrow = length(y))

# Coefficients, then standard errors.
estimates <- function(fit) c(fit$coefficients, sqrt(diag(fit$var)))
jobs <- list(
  "coxph.fit" = function() {
    estimates(coxph.fit(X, Surv(rep(1, length(y)), y), set,
      offset = NULL, init = NULL, control = coxph.control(), weights = NULL,
      method = "breslow", rownames = NULL, resid = FALSE
    ))
  },
  "clogit" = function() estimates(clogit(y ~ X + strata(set))),
  "Epi" = function() estimates(Epi::clogistic(y ~ X, strata = set)),
  "formula" = function() estimates(clogit(model, frame)),
  "infert" = function() {
    for (k in 1:100) fit <- clogit(case ~ spontaneous + induced + strata(stratum), infert)
    estimates(fit)
  },
  # Twenty replicates, each with its sets drawn afresh.
  "bootstrap" = function() {
    rows <- split(seq_along(y), set)
    for (k in 1:20) {
      drawn <- rows[sample(length(rows), replace = TRUE)]
      i <- unlist(drawn, use.names = FALSE)
      fit <- clogit(y[i] ~ X[i, ] + strata(rep(seq_along(drawn), lengths(drawn))))
    }
    estimates(fit)
  },
  # The first three columns are covariates, and each of the rest is an exposure.
  "screen" = function() sapply(4:ncol(X), function(j) coef(clogit(y ~ X[, c(1:3, j)] + strata(set)))[4]),
  # The Poisson form of Muff, Signer and Fieberg (2020): a huge fixed variance between strata.
  "glmmTMB" = function() {
    fit <- glmmTMB::glmmTMB(y ~ 0 + X1 + X2 + X3 + X4 + X5 + (1 | set) + (0 + X1 + X2 + X3 || group),
      data.frame(y, X, set, group = read("group")), family = poisson,
      start = list(theta = c(log(1e3), 0, 0, 0)), map = list(theta = factor(c(NA, 1:3)))
    )
    c(glmmTMB::fixef(fit)$cond, sqrt(diag(vcov(fit)$cond)))
  },
  # The curve at each of "grid", against the first of them.
  "mgcv" = function() {
    frame <- data.frame(y, X, set, time = 1)
    fit <- mgcv::gam(cbind(time, set) ~ s(X1) + X2, family = mgcv::cox.ph, weights = y, data = frame)
    curve <- predict(fit, data.frame(X1 = read("grid"), X2 = 0))
    curve - curve[1]
  },
  "mantelhaen" = function() mantelhaen.test(table(-X[, 1], -y, set), exact = TRUE)$p.value,
  "glmnet" = function() {
    path <- glmnet::glmnet(X, glmnet::stratifySurv(Surv(rep(1, length(y)), y), set),
      family = "cox", lambda = read("lambda"), standardize = FALSE, cox.ties = "breslow",
      control = list(thresh = read("thresh"), fdev = 0)
    )
    as.matrix(path$beta)
  }
)
if (job %in% c("Epi", "glmnet", "glmmTMB", "mgcv")) invisible(loadNamespace(job))
if (job == "formula") {
  frame <- data.frame(y, set = paste("set", set), X)
  model <- reformulate(c(names(frame)[-(1:2)], "strata(set)"), "y")
}

megabytes <- function(field) {
  if (!file.exists("/proc/self/status")) return(NaN)
  as.numeric(gsub("\\D", "", grep(field, readLines("/proc/self/status"), value = TRUE))) * 1024 / 1e6
}
invisible(gc())
if (file.exists("/proc/self/clear_refs")) cat("5", file = "/proc/self/clear_refs")
before <- megabytes("VmRSS")
times <- system.time(answer <- jobs[[job]]())[["elapsed"]]
memory <- megabytes("VmHWM") - before
while (length(times) < 5 && sum(times) < 4) times <- c(times, system.time(jobs[[job]]())[["elapsed"]])
answer[!is.finite(answer)] <- NaN
cat(sprintf(
  '{"seconds": %f, "memory": %f, "answer": [%s]}\n',
  median(times), memory, paste(sprintf("%.17g", answer), collapse = ",")
))
