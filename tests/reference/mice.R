# Run in this folder. Writes imputed.csv, and what mice makes of it to mice.json.
suppressMessages({
  library(mice)
  library(survival)
})
set.seed(1)
d <- infert[c("case", "stratum", "spontaneous", "induced")]
d$induced[sample(248, 70)] <- NA
d$spontaneous[sample(248, 30)] <- NA
imputed <- mice(d, m = 5, printFlag = FALSE)
write.csv(complete(imputed, "long"), "imputed.csv", row.names = FALSE, quote = FALSE)

fits <- with(imputed, clogit(case ~ spontaneous + factor(induced) + strata(stratum)))
fewer <- with(imputed, clogit(case ~ spontaneous + strata(stratum)))
pooled <- pool(fits)
jsonlite::write_json(digits = 10, path = "mice.json", list(
  table = unname(as.matrix(summary(pooled, conf.int = TRUE)[c("estimate", "std.error", "df", "p.value", "2.5 %")])),
  fmi = pooled$pooled$fmi,
  joint = c(D1(fits, fewer)$result),
  large = c(mitml::testModels(fits$analyses, fewer$analyses, method = "D1")$test)
))
