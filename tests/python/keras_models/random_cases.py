"""Every built-in layer that draws random numbers: name -> (a maker of the layer, a row's shape)."""

from keras import layers as L

IMAGE = (6, 6, 3)
UNIT = {"value_range": (0, 1)}

# Each multiplies its input by noise, or adds noise to it.
NOISE_CASES = {
    "AlphaDropout": (lambda: L.AlphaDropout(0.3), (8,)),
    "Dropout": (lambda: L.Dropout(0.3), (8,)),
    "Dropout along an axis": (lambda: L.Dropout(0.4, noise_shape=(None, 1, 4), seed=1), (3, 4)),
    "GaussianDropout": (lambda: L.GaussianDropout(0.3), (8,)),
    "GaussianNoise": (lambda: L.GaussianNoise(0.5), (8,)),
    "SpatialDropout1D": (lambda: L.SpatialDropout1D(0.3), (3, 4)),
    "SpatialDropout2D": (lambda: L.SpatialDropout2D(0.3, data_format="channels_first"), (3, 2, 2)),
    "SpatialDropout3D": (lambda: L.SpatialDropout3D(0.3), (2, 2, 2, 3)),
}

RANDOM_CASES = {
    **NOISE_CASES,
    "LSTM with dropout": (lambda: L.LSTM(4, dropout=0.4), (5, 3)),
    "LSTM with recurrent dropout": (lambda: L.LSTM(4, dropout=0.2, recurrent_dropout=0.5), (5, 3)),
    "GRU with recurrent dropout": (lambda: L.GRU(4, dropout=0.2, recurrent_dropout=0.5), (5, 3)),
    "SimpleRNN with dropout": (lambda: L.SimpleRNN(4, dropout=0.2, recurrent_dropout=0.3), (5, 3)),
    "Stacked cells with dropout": (
        lambda: L.RNN([L.GRUCell(4, recurrent_dropout=0.4), L.LSTMCell(3, dropout=0.4)]),
        (5, 3),
    ),
    "RandomBrightness": (lambda: L.RandomBrightness(0.3, **UNIT), IMAGE),
    "RandomContrast": (lambda: L.RandomContrast(0.5, **UNIT), IMAGE),
    "RandomFlip": (L.RandomFlip, IMAGE),
    "RandomGrayscale": (lambda: L.RandomGrayscale(0.5), IMAGE),
    "RandomInvert": (lambda: L.RandomInvert((0.5, 0.5), **UNIT), IMAGE),
    "RandomRotation": (lambda: L.RandomRotation(0.2), IMAGE),
    "RandomShear": (lambda: L.RandomShear(0.3, 0.2), IMAGE),
    "RandomTranslation": (lambda: L.RandomTranslation(0.3, 0.2, fill_mode="constant"), IMAGE),
    "RandomZoom": (lambda: L.RandomZoom(0.4, fill_mode="nearest"), IMAGE),
    "RandomCrop": (lambda: L.RandomCrop(4, 4), IMAGE),
    "RandomErasing": (lambda: L.RandomErasing((0.5, 0.5), **UNIT), IMAGE),
    "RandomColorDegeneration": (lambda: L.RandomColorDegeneration(0.8, **UNIT), IMAGE),
    "RandomSharpness": (lambda: L.RandomSharpness(0.8, **UNIT), IMAGE),
    "Solarization": (lambda: L.Solarization(0.3, 0.6, **UNIT), IMAGE),
}
