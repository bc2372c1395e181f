package dev.ptero

/** One token of an answer. Its text is whole characters, and so may be empty. */
public class Token internal constructor(
    json: Json,
) {
    public val id: Int = json.int("id")
    public val text: String = json.text("text")

    /** What it adds to the model's reasoning, which is no part of the text. */
    public val reasoning: String = json.text("reasoning")

    override fun toString(): String = text
}

/** Hears each token on the thread that asked for the answer. It must not call the model, except to cancel or close it. */
public fun interface TokenListener {
    /** Returns whether the answer is to go on. */
    public fun onToken(token: Token): Boolean
}

/** Why an answer ended. */
public enum class Stop { STOP_TOKEN, STOP_STRING, MAX_NEW_TOKENS, CONTEXT_FULL, CANCELLED, REPETITION }

/** A model's request to run a [Tool]. */
public class ToolCall private constructor(
    public val id: String,
    public val name: String,
    /** Maps, lists, strings, booleans, nulls, and numbers as `Long` or `Double`. [argumentsJson] has all digits of a longer number. */
    public val arguments: Map<String, Any?>,
    private val written: String?,
) {
    public constructor(id: String, name: String, arguments: Map<String, Any?>) : this(id, name, arguments, null)

    /** The arguments exactly as the model wrote them. */
    public val argumentsJson: String get() = written ?: Native.call("print_json", "value" to arguments) as String

    internal val json: Json
        get() = mapOf("id" to id, "type" to "function", "function" to mapOf("name" to name, "arguments" to (written ?: arguments)))

    override fun toString(): String = "$name($arguments)"

    internal companion object {
        fun of(json: Json): ToolCall {
            val function = json["function"] as Json? ?: json
            val given = function["arguments"]
            val written = function["arguments_json"] as String? ?: given as? String
            val parsed = if (given is String) parseOrNull(given) else given
            val arguments = (parsed as? Json).orEmpty().mapKeys { it.key.toString() }
            return ToolCall(json["id"] as String? ?: "", function.text("name"), arguments, written)
        }

        /** A message may hold any text as its arguments. */
        private fun parseOrNull(text: String): Any? =
            try {
                Native.parseJson(text)
            } catch (_: SchemaException) {
                null
            }
    }
}

/** The log-probability of a token, and in [alternatives] those of the likeliest ids at its place, best first. */
public class Logprob internal constructor(
    public val id: Int,
    public val logprob: Double,
    public val alternatives: Map<Int, Double>,
)

/** A finished answer. */
public class Answer internal constructor(
    json: Json,
) {
    /** Without reasoning, tool calls and the stop string. */
    public val text: String = json.text("text")
    public val reasoning: String = json.text("reasoning")
    public val toolCalls: List<ToolCall> = json.list("tool_calls").map { ToolCall.of(it as Json) }
    public val tokenIds: List<Int> = json.list("token_ids").map { (it as Number).toInt() }

    /** One for each token, if [GenerationOptions.logprobs] asked for them. */
    public val logprobs: List<Logprob> = json.list("logprobs").map { logprob(it as Json) }
    public val stop: Stop = Stop.valueOf(json.text("stop").uppercase())

    /** What the caller should know, such as that a setting had no effect. */
    public val notes: List<String> = json.list("notes").map { it as String }

    /** How many of the conversation's oldest turns left the prompt to make room. */
    public val droppedTurns: Int = json.int("dropped_turns")
    public val promptTokens: Int = json.int("prompt_tokens")

    /** How many of the prompt's tokens were in the cache already. */
    public val reusedTokens: Int = json.int("reused_tokens")

    /** The calls of the image encoder. A picture that the model has seen before takes none. */
    public val encodedTiles: Int = json.int("encoded_tiles")

    /** With speculation, how many draft tokens were right. Each saved a call of the model. */
    public val acceptedTokens: Int = json.int("accepted_tokens")

    /** NaN if there was nothing to time. */
    public val prefillTokensPerSecond: Double = json.double("prefill_tokens_per_s")

    /** NaN if there was nothing to time. */
    public val decodeTokensPerSecond: Double = json.double("decode_tokens_per_s")

    override fun toString(): String = text

    private fun logprob(json: Json): Logprob {
        val pairs = json.list("top").map { it as List<*> }
        val alternatives = pairs.associate { (id, value) -> (id as Long).toInt() to (value as Double? ?: Double.NEGATIVE_INFINITY) }
        return Logprob(json.int("id"), json.double("logprob"), alternatives)
    }
}
