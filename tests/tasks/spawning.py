"""The toy task with loader workers that are spawned, as on macOS. Its model cannot be pickled."""

from toy import Toy

from muster.engine.reading import loading

loading.START_METHOD = "spawn"


class Spawning(Toy):
    def build_model(self, make):
        model = make()
        model.activation = lambda inputs: inputs
        return model
