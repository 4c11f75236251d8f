"""Teaches a small model to answer sums briefly, with Baton as the rollout engine. It takes a few minutes on a CPU.

    OMP_NUM_THREADS=1 python examples/reinforce.py

Each step samples several replies to each question, pushes the model towards those that beat their group's mean reward,
and sends the changed tensors to the running cluster.
"""

import argparse
import random
import re
import secrets
from collections.abc import Callable, Iterator, Sequence

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

import baton
from baton.client.sync import Admin
from baton.client.trainer import safetensors_pieces

QUESTIONS_PER_STEP = 4
REPLIES_PER_QUESTION = 8
MAX_NEW_TOKENS = 12
TEMPERATURE = 0.8
# Only the last layers learn, which keeps the backward pass and each update small.
TRAINED_LAYERS = 4

Reward = Callable[[baton.Reply, int], float]


def is_right_and_brief(reply: baton.Reply, answer: int) -> float:
    return float(reply.finish_reason == "stop" and re.findall(r"\d+", reply.text)[-1:] == [str(answer)])


def roll_out(client: baton.Baton, question: str, seed: int) -> tuple[list[int], list[baton.Reply]]:
    prompt = client.tokenize([{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}])
    replies = client.generate_batch(
        [prompt],
        n=REPLIES_PER_QUESTION,
        max_new_tokens=MAX_NEW_TOKENS,
        temperature=TEMPERATURE,
        seed=seed,
        return_logprob=True,
        logprobs_after_temperature=True,
    )
    return prompt, replies


def logprobs_of(policy: PreTrainedModel, prompt: list[int], replies: Sequence[baton.Reply]) -> torch.Tensor:
    """Of all the replies' tokens, end to end. They lie in one row behind their prompt, to compute that once."""
    shared = len(prompt) - 1
    # Each input is a token, its position, and the reply that it belongs to, or -1 for all of them.
    inputs = [(token, position, -1) for position, token in enumerate(prompt[:shared])]
    for owner, reply in enumerate(replies):
        inputs += [(token, at, owner) for at, token in enumerate([prompt[-1], *reply.token_ids[:-1]], shared)]
    tokens, positions, owners = torch.tensor(inputs).T
    sees = ((owners == -1) | (owners == owners[:, None])).tril()
    outputs = policy(tokens[None], attention_mask=sees[None, None], position_ids=positions[None])
    chosen = [token for reply in replies for token in reply.token_ids]
    return (outputs.logits[0, shared:] / TEMPERATURE).log_softmax(-1)[range(len(chosen)), chosen]


def loss(
    policy: PreTrainedModel, prompt: list[int], replies: Sequence[baton.Reply], rewards: list[float]
) -> torch.Tensor:
    """Each token's advantage, weighted by how much likelier the policy finds it than the rollout did."""
    sampled = torch.tensor([logprob for reply in replies for logprob in reply.logprobs])
    ratios = (logprobs_of(policy, prompt, replies) - sampled).exp()
    lengths = torch.tensor([len(reply.token_ids) for reply in replies])
    advantages = (torch.tensor(rewards) - torch.tensor(rewards).mean()).repeat_interleave(lengths)
    return -(advantages * ratios).sum() / len(replies)


def train(
    policy: PreTrainedModel, client: baton.Baton, admin: Admin, reward: Reward, learning_rate: float, steps: int
) -> Iterator[tuple[str, float]]:
    """Yields, for each step, the weight version that made its rollouts and their mean reward."""
    policy.requires_grad_(False).get_decoder().layers[-TRAINED_LAYERS:].requires_grad_(True)
    trained = {name: tensor for name, tensor in policy.named_parameters() if tensor.requires_grad}
    optimizer = torch.optim.Adam(trained.values(), lr=learning_rate)
    rng = random.Random(0)
    for step in range(1, steps + 1):
        earned = []
        for _ in range(QUESTIONS_PER_STEP):
            a, b = rng.randint(1, 4), rng.randint(1, 5)
            prompt, replies = roll_out(client, f"What is {a} + {b}?", seed=rng.getrandbits(32))
            earned += (rewards := [reward(reply, a + b) for reply in replies])
            if len(set(rewards)) > 1:  # or no reply has an advantage
                loss(policy, prompt, replies, rewards).backward()
        optimizer.step()
        optimizer.zero_grad()
        admin.update_weights_from_tensor(safetensors_pieces(trained), weight_version=f"step-{step}")
        yield replies[0].weight_version, sum(earned) / len(earned)


def main() -> None:
    parser = argparse.ArgumentParser(description="Reinforcement learning with Baton as the rollout engine.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    options = parser.parse_args()

    policy = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    key = secrets.token_hex(16)
    with (
        baton.serve(options.model, device="cpu", kv_tokens=4096, weight_version="step-0", admin_key=key) as server,
        Admin(server.grpc_addresses, admin_key=key) as admin,
    ):
        steps = train(policy, server.client, admin, is_right_and_brief, options.learning_rate, options.steps)
        for version, mean_reward in steps:
            print(f"{version}: mean reward {mean_reward:.2f}", flush=True)


if __name__ == "__main__":
    main()
