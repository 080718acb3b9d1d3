"""The models that a config can name. Each calls its last layer `head`."""

import flax.linen as nn
import jax


class CNN(nn.Module):
    classes: int
    channels: tuple[int, ...]
    dropout: float

    @nn.compact
    def __call__(self, x: jax.Array, training: bool) -> jax.Array:
        for channels in self.channels:
            x = nn.Conv(channels, (3, 3), use_bias=False)(x)
            x = nn.relu(nn.BatchNorm(use_running_average=not training, momentum=0.9)(x))
        x = nn.max_pool(x, (2, 2), (2, 2)).reshape(len(x), -1)
        x = nn.Dropout(self.dropout, deterministic=not training)(x)
        return nn.Dense(self.classes, name="head")(x)


class ResNet18(nn.Module):
    """Its layers have torchvision's names, so that such a file loads with no rules."""

    classes: int

    @nn.compact
    def __call__(self, x: jax.Array, training: bool) -> jax.Array:
        def conv_norm(x, features, size, stride, conv, norm):
            x = nn.Conv(features, (size, size), stride, size // 2, use_bias=False, name=conv)(x)
            # Small batches of 1x1 features give poor statistics, so the pretrained ones stay.
            return nn.BatchNorm(use_running_average=True, name=norm)(x)

        x = jax.image.resize((2 * x - 1).repeat(3, -1), (len(x), 32, 32, 3), "bilinear")
        x = nn.relu(conv_norm(x, 64, 7, 2, "conv1", "bn1"))
        x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for stage in range(4):
            for index in range(2):
                at, width = f"layer{stage + 1}_{index}_", 64 << stage
                stride = 2 if stage and not index else 1
                y = nn.relu(conv_norm(x, width, 3, stride, f"{at}conv1", f"{at}bn1"))
                y = conv_norm(y, width, 3, 1, f"{at}conv2", f"{at}bn2")
                if stride > 1:
                    x = conv_norm(x, width, 1, stride, f"{at}downsample_0", f"{at}downsample_1")
                x = nn.relu(x + y)
        return nn.Dense(self.classes, name="head")(x.mean((1, 2)))


MODELS = {"cnn": CNN, "resnet18": ResNet18}
