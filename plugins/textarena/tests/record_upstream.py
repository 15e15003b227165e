"""Plays seeded moves on TextArena itself, one game at a time, and records its observations and rewards.

A script, so that it runs in a process which the plugin has not patched: `record_upstream.py OUTPUT SEEDS ID...`.
"""

import json
import random
import sys
from pathlib import Path

import textarena

JUNK = ["", "I am not sure.", "[nonsense]", "[99 99]"]
DIRECTIONS = ["up", "down", "left", "right"]
MAX_MOVES = 45


def solve_hanoi(disks, source="A", spare="B", target="C"):
    if not disks:
        return []
    return [
        *solve_hanoi(disks - 1, source, target, spare),
        f"{source} {target}",
        *solve_hanoi(disks - 1, spare, source, target),
    ]


def get_candidate_moves(game, env, rng):
    """Moves that are likely to be valid. Some look at the solution, so that games are won too."""
    state = env.state.game_state
    match game:
        case "2048" | "FifteenPuzzle" | "FrozenLake" | "Sokoban":
            return DIRECTIONS
        case "Bandit":
            return env.buttons
        case "Blackjack":
            return ["Hit", "Stand"]
        case "Countdown":
            return ["{} {} {}".format(*rng.sample(range(len(env.numbers)), 2), rng.choice("+-*/"))]
        case "Crosswords":
            cells = [(r, c) for r, row in enumerate(state["board"]) for c, cell in enumerate(row) if cell == "_"]
            return [f"{r} {c} {state['solution'][r][c]}" for r, c in cells]
        case "Cryptarithm":
            return [f"{letter} {digit}" for letter, digit in zip("SENDMORY", "95671082", strict=True)]
        case "GuessTheNumber":
            return [str(number) for number in range(1, env.max_number + 1)]
        case "LightsOut":
            return [f"{rng.randrange(5)} {rng.randrange(5)}"]
        case "LogicPuzzle":
            rows = [row for grid in env.game_board_solution.values() for row in grid.items()]
            return [f"{name} {item} {mark}" for name, marks in rows for item, mark in marks.items()]
        case "Mastermind":
            return [" ".join(map(str, rng.sample(state["secret_code"], env.code_length)))]
        case "Minesweeper":
            return [f"{r} {c}" for r in range(env.rows) for c in range(env.cols) if not env.revealed[r][c]]
        case "PegJump":
            board = state["board"]
            return [f"{a} {c}" for a, b, c in env.ALLOWED_MOVES if board[a] and board[b] and not board[c]]
        case "RushHour":
            return [f"{car}{direction}" for car in state["vehicles"] for direction in "+-"]
        case "Secretary":
            return ["accept", "continue", "continue"]
        case "Set":
            return [", ".join(map(str, rng.sample(range(1, 13), 3)))]
        case "Slitherlink":
            return [f"{rng.choice('hv')} {rng.randrange(4)} {rng.randrange(4)}"]
        case "Sudoku":
            cells = [(r, c) for r in range(9) for c in range(9) if not state["board"][r][c]]
            return [f"{r + 1} {c + 1} {env.full_grid[r][c]}" for r, c in cells]
        case "ThreeCardMonte":
            return ["0", "1", "2"]
        case "TowerOfHanoi":
            return [solve_hanoi(env.num_disks)[env.state.turn]]
        case "UltimateTexasHoldem":
            return state["legal_actions"]


def play_game(game_id, seed):
    rng = random.Random(f"{game_id} {seed}")
    env = textarena.make(game_id)
    env.reset(num_players=1, seed=seed)
    texts, moves, history_length, done = [], [], 0, False
    while not done:
        history = env.get_observation()[1]
        texts.append(history[history_length:])
        history_length = len(history)
        if len(moves) >= MAX_MOVES or rng.random() < (0.3 if seed % 2 else 0):
            moves.append(rng.choice(JUNK))
        else:
            move = rng.choice(get_candidate_moves(game_id.partition("-")[0], env, rng))
            moves.append(rng.choice(["[{}]", "{}"]).format(move))
        done = env.step(moves[-1])[0] or env.state.done  # UltimateTexasHoldem does not return a forfeit
    return {"game": game_id, "seed": seed, "texts": texts, "moves": moves, "reward": env.close()[0][0]}


if __name__ == "__main__":
    output, seeds, *ids = sys.argv[1:]
    Path(output).write_text(json.dumps([play_game(game_id, seed) for game_id in ids for seed in range(int(seeds))]))
