"""The R2D2 agent."""

from torch import Tensor

from apex.adders.sequences import SequenceAdder
from apex.agents.contract import Losses, Tree
from apex.agents.dqn.agent import QAgent
from apex.agents.dqn.network import QNetwork
from apex.agents.dqn.objective import QObjective
from apex.agents.r2d2.deployed import RecurrentGreedy
from apex.agents.r2d2.network import RecurrentQNetwork
from apex.agents.r2d2.objective import SequenceObjective
from apex.agents.r2d2.policy import RecurrentPolicy
from apex.agents.r2d2.traits import R2d2Settings, R2d2Traits
from apex.agents.registry import register_agent
from apex.core.arrays import Tensors


class R2d2Agent(R2d2Traits, QAgent):
    settings: R2d2Settings
    _policy_class = RecurrentPolicy

    def build_network(self) -> RecurrentQNetwork:
        return RecurrentQNetwork(self._spaces, self._common, self._network_settings, self.settings)

    def loss(self, online: QNetwork, target: QNetwork, batch: Tree, step: Tensor) -> Losses:
        per_step = QObjective(self._head, self._common)
        return SequenceObjective(per_step, self.settings, has_masks=bool(self._spaces.mask))(online, target, batch)

    def make_deployed(self, weights: Tensors) -> RecurrentGreedy:
        network = self._completed(self.build_network())
        return RecurrentGreedy(network, weights, self._spaces, self._head, self._common, self.settings)

    def make_adder(self, policy: RecurrentPolicy, *, block_items: int, hindsight: bool = False) -> SequenceAdder:
        return SequenceAdder(
            self._spaces,
            self.sequence_windows(self._common, self.settings),
            gamma=self._common.gamma,
            max_share=self.settings.max_share,
            evaluate=policy.state_values_after,
            shape_rewards=self._common.shape_rewards,
            normalize=self._normalizer(policy),
            squash=self._head.squash_array,
        )


register_agent("r2d2", R2d2Agent)
