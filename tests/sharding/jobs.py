"""What the tests run on several devices. Each job gives NumPy results, which the test compares."""

import collections
import contextlib
import re
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import numpy as np

import jquant
import jquant.generation
from jquant.generation import speculation
from jquant.nn.layer import layers


def load(folder, mesh, **options):
    """Unless a test asks, activations stay float: their rounding would magnify the last bits of a sum."""
    return jquant.load(folder, mesh=mesh, **{"round_activations": False} | options)


def results(folder, mesh, inputs, generation=None, **options):
    """The outputs at real positions, and with `generation` the tokens."""
    model = load(folder, mesh, **options)
    output = jax.device_get(model(**inputs))
    found = {"hidden": output.last_hidden_state[output.attention_mask]}
    if output.logits is not None:
        is_pooled = output.logits.ndim == 2
        found["logits"] = output.logits if is_pooled else output.logits[output.attention_mask]
    if output.cross_attentions is not None:
        found["cross_attentions"] = np.stack(output.cross_attentions, -1).swapaxes(1, 2)[output.attention_mask]
    if generation is not None:
        source = {name: value for name, value in inputs.items() if not name.startswith(("decoder", "output"))}
        found["tokens"] = np.asarray(jquant.generate(model, **source, **generation).sequences)
    return found


def many_results(cases):
    return [results(*arguments, **options) for arguments, options in cases]


def cached_logits(folder, mesh, ids, dtype):
    """Feeds `ids` in two halves. Gives the logits, and the share of the cache that one device holds."""
    model, logits = load(folder, mesh), []
    cache = model.init_cache(len(ids), 16, dtype=dtype)
    for half in np.split(ids, 2, axis=1):
        output = model(half, past_key_values=cache)
        cache = output.past_key_values
        logits.append(output.logits)
    keys = next(iter(cache.layers.values())).keys
    return np.concatenate(logits, axis=1), keys.addressable_shards[0].data.size / keys.size


def saved(folder, target, steps, **options):
    """Loads onto the first mesh, goes through the other steps, and saves into a folder for this process."""
    model = jquant.load(folder, mesh=steps[0], **options)
    for step in steps[1:]:
        model = jquant.quantize(model, **step) if "scheme" in step else jquant.to(model, **step)
    jquant.save(model, target / str(jax.process_index()))
    return model.backend, model.mesh and dict(model.mesh.shape)


def footprint(folder, mesh, **options):
    """The bytes on each device, the reports, and the most that NumPy held while loading."""
    tracemalloc.start()
    model = jquant.load(folder, mesh=mesh, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    held = collections.Counter()
    for leaf in jax.tree.leaves(model):
        held.update({shard.device.id: shard.data.nbytes for shard in leaf.addressable_shards})
    return list(held.values()), {report.path: report for report in jquant.inspect(model)}, peak


def collectives(text):
    """The results of each kind of collective in a compiled program, as pairs of dtype and size."""
    found = collections.defaultdict(list)
    kinds = "all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"
    for result, kind in re.findall(rf" = (.*?) ({kinds})(?:-done)?\(", text):
        arrays = re.findall(r"(\w+)\[([\d,]*)\]", result)
        found[kind] += [(dtype, int(np.prod([int(n) for n in shape.split(",") if n]))) for dtype, shape in arrays]
    return dict(found)


def compiled_generation(folder, mesh, ids, **options):
    """The collectives and the temporary bytes of a whole generation."""
    generate = jax.jit(lambda model, ids: jquant.generate(model, ids, max_new_tokens=4).sequences)
    compiled = generate.lower(jquant.load(folder, mesh=mesh, **options), ids).compile()
    return collectives(compiled.as_text()), compiled.memory_analysis().temp_size_in_bytes


def repeated_calls(folder, mesh, ids, count):
    """Calls from three threads, of which none awaits a result."""
    model = jquant.load(folder, mesh=mesh, quantize="int8")
    with ThreadPoolExecutor(3) as pool:
        return jax.device_get(list(pool.map(lambda _: model(ids).logits, range(count))))


def parts_called_alone(folder, mesh, ids):
    """On a caller's own mesh, whose axes are explicit. The last result is a gradient."""
    model = load(folder, mesh and jax.make_mesh(tuple(mesh.values()), tuple(mesh)), quantize="int8")
    with jax.set_mesh(model.mesh):
        rows = model.embedding(ids)
        states = np.nan_to_num(rows)
        heads = [model.head(states[0], model.embedding), model.embedding.attend(states[0, 0])]
        gradient = jax.grad(lambda x: model(inputs_embeds=x).logits.std())(states[:, :3])
        return jax.device_get([rows, *heads, gradient])


def called_under_explicit_axes(folder, ids):
    mesh = jax.make_mesh((2,), ("model",), (jax.sharding.AxisType.Explicit,), devices=jax.devices()[:2])
    with jax.set_mesh(mesh):
        load(folder, mesh)(ids)


def queued_and_reused(folder, mesh, prompts):
    """Tokens from a queue of prompts, from a prompt that continues a cached one, and from prompt lookup."""
    model, cache = load(folder, mesh), jquant.generation.PromptCache()
    results = list(jquant.generation.generate_many(model, prompts, batch_size=2, max_new_tokens=4))
    for prompt in (prompts[0], prompts[0] + prompts[1]):
        results.append(jquant.generate(model, [prompt], max_new_tokens=4, prompt_cache=cache))
    results.append(jquant.generate(model, [prompts[0] * 3], max_new_tokens=4, prompt_lookup_num_tokens=2))
    return [np.asarray(result.sequences).tolist() for result in results], cache.reused


def searched_and_sampled(folder, mesh, prompts):
    """Tokens from beams, and from samples with a key and an assistant, in a batch and in a queue."""
    model = load(folder, mesh)
    sampling = {"do_sample": True, "key": jax.random.key(1), "assistant_model": model, "max_new_tokens": 5}
    results = [
        jquant.generate(model, [prompts[0]], num_return_sequences=2, **sampling),
        *jquant.generate_many(model, prompts, batch_size=2, **sampling),
        *jquant.generate_many(model, prompts, batch_size=4, num_beams=2, max_new_tokens=5),
    ]
    return [np.asarray(result.sequences).tolist() for result in results]


def assistant_bytes(folder, mesh):
    """What one device holds of a model, and of the same model where the decode loop takes it as the assistant."""
    model = load(folder, mesh)
    stopped = mock.patch.object(speculation, "speculate", side_effect=KeyboardInterrupt)
    with stopped as speculate, contextlib.suppress(KeyboardInterrupt):
        jquant.generate(model, [[5]], assistant_model=model)
    trees = model, speculate.call_args.args[5]
    return [sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(tree)) for tree in trees]


def split_layer_called_alone(folder, mesh):
    layer = dict(layers(load(folder, mesh)))["decoder.blocks.0.feed_forward.up"]
    layer(np.ones((1, layer.in_features), np.float32))


def piped(folder, mesh, texts, **options):
    return jquant.pipeline(folder, mesh=mesh)(texts, **options)


def command(*arguments):
    from typer.testing import CliRunner

    from jquant.cli.app import app

    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout
