package dev.ptero

import java.io.File

/** How fast the NPU is asked to run. */
public enum class Performance {
    SYSTEM,
    SUSTAINED_HIGH,
    BURST,
    HIGH,
    POWER_SAVER,
    LOW_POWER_SAVER,
    HIGH_POWER_SAVER,
    LOW_BALANCED,
    BALANCED,
}

/** Choices for loading. A file that ptero exported needs none. Each method returns a changed copy. */
public class LoadOptions private constructor(
    internal val values: Map<String, Any>,
) {
    public constructor() : this(emptyMap())

    private fun with(entry: Pair<String, Any>) = LoadOptions(values + entry)

    internal fun without(vararg names: String) = LoadOptions(values - names.toSet())

    /** The threads for a twin. By default, one for each core but the little ones. */
    public fun threads(count: Int): LoadOptions {
        if (count < 1) throw InvalidOptionException("a model needs at least one thread, not $count")
        return with("threads" to count)
    }

    /** The NPU's clocks. The default is [Performance.BURST]. */
    public fun performance(mode: Performance): LoadOptions = with("performance" to mode.name)

    /** A tokenizer, for a file that holds none. */
    public fun tokenizer(file: File): LoadOptions = with("tokenizer" to file.path)

    /** The `.ptd` files with the weights of an ExecuTorch file, if they are not named like it. */
    public fun data(vararg files: File): LoadOptions = with("data" to files.map { it.path })

    /** The folder of Qualcomm's libraries, if they are not the app's own. */
    public fun qnnLibraries(folder: File): LoadOptions = with("qnn_sdk" to folder.path)

    /** Takes one token a call. By default the NPU checks drafts too, where that costs nothing. */
    public fun withoutSpeculation(): LoadOptions = without("draft").with("speculate" to "off")

    /** Drafts tokens from the text so far, also where a wrong draft costs time. The answer stays the same. */
    public fun speculateByLookup(): LoadOptions = without("draft").with("speculate" to "lookup")

    /** Drafts them with the small model in [file], which has the same tokenizer. */
    public fun draftModel(file: File): LoadOptions = without("speculate").with("draft" to file.path)

    /** The memory for the caches of conversations other than the latest. */
    public fun cacheBytes(bytes: Long): LoadOptions = with("cache_bytes" to bytes)

    /** Any option, by its name in the documentation. The value is a list, string, number or boolean. */
    public fun set(
        name: String,
        value: Any,
    ): LoadOptions = with(name to value)
}

/** A function that the model may ask to have run. [parametersSchema] is a JSON schema of its arguments. */
public class Tool(
    public val name: String,
    public val description: String,
    public val parametersSchema: String,
) {
    internal val json =
        mapOf(
            "type" to "function",
            "function" to mapOf("name" to name, "description" to description, "parameters" to Native.parseJson(parametersSchema)),
        )
}

/** Whether an answer may, must not or must call a tool. */
public enum class ToolChoice { AUTO, NONE, REQUIRED }

/**
 * The settings of an answer. Each method returns a changed copy.
 *
 * What is not set follows what the model's makers state. A value out of range gives an
 * [InvalidOptionException] when it is used.
 */
public class GenerationOptions private constructor(
    internal val values: Map<String, Any?>,
) {
    public constructor() : this(emptyMap())

    /** Any setting, by its name in OpenAI's requests. The value is a map, list, string, number or boolean. */
    public fun set(
        name: String,
        value: Any?,
    ): GenerationOptions = GenerationOptions(values + (name to value))

    public fun maxTokens(count: Int): GenerationOptions = set("max_tokens", count)

    /** The most tiles that each picture is cut into. Fewer take fewer tokens and less time, and show less. */
    public fun maxTiles(count: Int): GenerationOptions = set("max_tiles", count)

    /** 0 always picks the likeliest token. */
    public fun temperature(value: Double): GenerationOptions = set("temperature", value)

    public fun topK(count: Int): GenerationOptions = set("top_k", count)

    public fun topP(value: Double): GenerationOptions = set("top_p", value)

    public fun minP(value: Double): GenerationOptions = set("min_p", value)

    public fun repetitionPenalty(value: Double): GenerationOptions = set("repetition_penalty", value)

    public fun presencePenalty(value: Double): GenerationOptions = set("presence_penalty", value)

    public fun frequencyPenalty(value: Double): GenerationOptions = set("frequency_penalty", value)

    public fun seed(value: Long): GenerationOptions = set("seed", value)

    /** Finite values to add to the logits of these token ids. */
    public fun logitBias(biases: Map<Int, Double>): GenerationOptions = set("logit_bias", biases.toMap())

    /** Fills [Answer.logprobs], with this many of the likeliest tokens at each step. */
    public fun logprobs(alternatives: Int): GenerationOptions = set("logprobs", alternatives)

    /** The answer ends before the first of these texts. */
    public fun stop(vararg texts: String): GenerationOptions = set("stop", texts.toList())

    /** The answer also ends at any of these tokens. */
    public fun stopTokenIds(vararg ids: Int): GenerationOptions = set("stop_token_ids", ids.toList())

    /** Whether special tokens are left out of the text, as they are by default. */
    public fun skipSpecialTokens(skip: Boolean): GenerationOptions = set("skip_special_tokens", skip)

    /** The answer is JSON that fits this schema, unless it is cut short: see [Answer.stop]. */
    public fun jsonSchema(schema: String): GenerationOptions =
        set("json_schema", Native.parseJson(schema) ?: throw SchemaException("null is no JSON schema"))

    /** The answer matches this regular expression, unless it is cut short. */
    public fun regex(pattern: String): GenerationOptions = set("regex", pattern)

    /** The tools that the model may call. Its calls come in [Answer.toolCalls], and you run them. */
    public fun tools(vararg tools: Tool): GenerationOptions = set("tools", tools.map { it.json })

    public fun toolChoice(choice: ToolChoice): GenerationOptions = set("tool_choice", choice.name.lowercase())

    /** The answer must call this tool. */
    public fun toolChoice(tool: Tool): GenerationOptions = set("tool_choice", tool.json)

    /** Whether a model that can reason before it answers does so. */
    public fun thinking(enabled: Boolean): GenerationOptions = set("thinking", enabled)

    /** How much it reasons: `none`, `minimal`, `low`, `medium`, `high`, `xhigh` or `max`. */
    public fun reasoningEffort(level: String): GenerationOptions = set("reasoning_effort", level)

    /** Whether [Conversation.reply] continues the last message, and opens no new turn. */
    public fun continueFinalMessage(enabled: Boolean): GenerationOptions = set("continue_final_message", enabled)

    /** Who asks. An answer reuses only what was cached for the same owner. */
    public fun cacheOwner(owner: String): GenerationOptions = set("cache_owner", owner)
}
