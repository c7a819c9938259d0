"""What a SetFit head's pickle may name without trust_remote_code: exact classes and functions, never a whole module.

None of them reads or writes a file, imports by name, or unpickles. Arrays and tensors are rebuilt by head_pickle.py.
Before you add a class, check that it calls no method whose name is saved with it, as StackingClassifier does.
"""

_OTHERS = {
    "builtins": "set frozenset slice",
    "collections": "OrderedDict",
    "scipy.sparse._csr": "csr_array csr_matrix",
    "setfit.modeling": "SetFitHead",
    "torch": "device",
    "torch.nn.modules.linear": "Linear",
}
# From version 1.2 on, with the parts that the estimators hold once they are fitted.
_SCIKIT_LEARN = {
    "_loss._loss": "CyHalfBinomialLoss CyHalfMultinomialLoss CyHalfSquaredError __pyx_unpickle_CyHalfBinomialLoss "
    "__pyx_unpickle_CyHalfMultinomialLoss __pyx_unpickle_CyHalfSquaredError",
    "_loss.link": "IdentityLink Interval LogitLink MultinomialLogit",
    "_loss.loss": "HalfBinomialLoss HalfMultinomialLoss HalfSquaredError",
    "calibration": "CalibratedClassifierCV _CalibratedClassifier _SigmoidCalibration",
    "decomposition._pca": "PCA",
    "decomposition._truncated_svd": "TruncatedSVD",
    "discriminant_analysis": "LinearDiscriminantAnalysis QuadraticDiscriminantAnalysis",
    "dummy": "DummyClassifier DummyRegressor",
    "ensemble._bagging": "BaggingClassifier",
    "ensemble._forest": "ExtraTreesClassifier RandomForestClassifier RandomForestRegressor",
    "ensemble._gb": "GradientBoostingClassifier",
    "ensemble._gb_losses": "BinomialDeviance MultinomialDeviance",
    "ensemble._hist_gradient_boosting.binning": "_BinMapper",
    "ensemble._hist_gradient_boosting.gradient_boosting": "HistGradientBoostingClassifier",
    "ensemble._hist_gradient_boosting.predictor": "TreePredictor",
    "ensemble._voting": "VotingClassifier",
    "ensemble._weight_boosting": "AdaBoostClassifier",
    "gaussian_process._gpc": "GaussianProcessClassifier _BinaryGaussianProcessClassifierLaplace",
    "gaussian_process.kernels": "ConstantKernel Product RBF",
    "isotonic": "IsotonicRegression",
    "linear_model._base": "LinearRegression",
    "linear_model._logistic": "LogisticRegression LogisticRegressionCV",
    "linear_model._passive_aggressive": "PassiveAggressiveClassifier",
    "linear_model._perceptron": "Perceptron",
    "linear_model._ridge": "Ridge RidgeClassifier RidgeClassifierCV",
    "linear_model._sgd_fast": "Hinge Log ModifiedHuber SquaredHinge",
    "linear_model._stochastic_gradient": "SGDClassifier",
    "metrics._dist_metrics": "EuclideanDistance EuclideanDistance64 ManhattanDistance ManhattanDistance64 newObj",
    "model_selection._search": "GridSearchCV RandomizedSearchCV",
    "multiclass": "OneVsOneClassifier OneVsRestClassifier OutputCodeClassifier _ConstantPredictor",
    "multioutput": "ClassifierChain MultiOutputClassifier",
    "naive_bayes": "BernoulliNB ComplementNB GaussianNB MultinomialNB",
    "neighbors._ball_tree": "BallTree newObj",
    "neighbors._classification": "KNeighborsClassifier RadiusNeighborsClassifier",
    "neighbors._kd_tree": "KDTree newObj",
    "neighbors._nearest_centroid": "NearestCentroid",
    "neural_network._multilayer_perceptron": "MLPClassifier",
    "pipeline": "Pipeline",
    "preprocessing._data": "MaxAbsScaler MinMaxScaler Normalizer RobustScaler StandardScaler",
    "preprocessing._label": "LabelBinarizer LabelEncoder",
    "svm._classes": "LinearSVC NuSVC SVC SVR",
    "tree._classes": "DecisionTreeClassifier DecisionTreeRegressor ExtraTreeClassifier",
    "tree._tree": "Tree",
}
# A fitted head still holds these, but no prediction uses them, so they are never imported.
_OF_TRAINING = {
    "numpy.random._mt19937": "MT19937",
    "numpy.random._pcg64": "PCG64",
    "numpy.random._pickle": "__bit_generator_ctor __generator_ctor __randomstate_ctor",
    "numpy.random.bit_generator": "SeedSequence __pyx_unpickle_SeedSequence",
    "sklearn.metrics._classification": "accuracy_score balanced_accuracy_score f1_score",
    "sklearn.metrics._scorer": "_PassthroughScorer _PredictScorer _Scorer _passthrough_scorer",
    "sklearn.model_selection._split": "KFold StratifiedKFold",
    "sklearn.neural_network._stochastic_optimizers": "AdamOptimizer SGDOptimizer",
    "sklearn.utils._bunch": "Bunch",
    "sklearn.utils._metadata_requests": "MetadataRequest MethodMetadataRequest",
}


def _pairs(by_module: dict[str, str]) -> frozenset[tuple[str, str]]:
    return frozenset((module, name) for module, names in by_module.items() for name in names.split())


IMPORTED = _pairs(_OTHERS | {f"sklearn.{module}": names for module, names in _SCIKIT_LEARN.items()})
NEVER_IMPORTED = _pairs(_OF_TRAINING)
# ClassifierChain calls the method that its attribute chain_method_ names.
CHAIN_METHODS = ("predict", "predict_proba", "predict_log_proba", "decision_function")
