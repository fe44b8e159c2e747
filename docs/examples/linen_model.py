"""Your own Linen module, arrays and optimiser. Run it again and it resumes."""

import optax
from flax import linen as nn
from sklearn.datasets import load_digits

import cl_jax


class Features(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.9)(nn.Dense(128)(x))
        return nn.Dropout(0.2, deterministic=not train)(cl_jax.activation(x))


x, y = load_digits(return_X_y=True)
data = {"x_train": x[:1400], "y_train": y[:1400], "x_test": x[1400:], "y_test": y[1400:]}
options = {"data": data, "model": Features(), "optimizer": optax.adamw(3e-3)}
results = cl_jax.run("si_xda", **options, tasks=3, epochs=5, reference="none", out="runs/linen")

predict = cl_jax.load("runs/linen", model=Features())
print("classes", predict.class_names(0), "probabilities", predict(x[:1], task=0).probabilities)
print("accuracy", results["runs"][0]["average_accuracy"])
