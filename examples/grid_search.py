"""Choose a lasso penalty with scikit-learn, by the held-out conditional likelihood."""

import jax
import numpy as np
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jclogit

# 120 sets of 1:3, in which two of 20 covariates matter.
X = np.random.default_rng(0).standard_normal((480, 20))
strata = np.arange(480) // 4
cases = jclogit.sample(jax.random.key(0), (X[:, 0] - X[:, 1]).reshape(-1, 4), 1).ravel()

# The strata travel in y, which is split with the rows but never transformed.
search = GridSearchCV(
    make_pipeline(StandardScaler(), jclogit.ConditionalLogit()),
    {"conditionallogit__alpha": [0.001, 0.07, 1.0]},
    cv=GroupKFold(3),
)
search.fit(X, np.column_stack([cases, strata]), groups=strata)
print(search.best_params_, search.best_estimator_[-1].coef_.round(2))
