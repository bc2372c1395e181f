package dev.ptero

import java.io.File
import java.nio.ByteBuffer
import java.nio.ByteOrder
import java.util.concurrent.ConcurrentHashMap

/** How texts are embedded or reranked. What is not set follows the model's makers. Each method returns a changed copy. */
public class EmbedOptions private constructor(
    internal val values: Map<String, Any>,
) {
    public constructor() : this(emptyMap())

    /** Puts one of [Embedder.prompts], such as `query`, before each text. */
    public fun promptName(name: String): EmbedOptions = EmbedOptions(values + ("prompt_name" to name))

    /** Puts [text] before each text. An empty one turns the model's default off. */
    public fun prompt(text: String): EmbedOptions = EmbedOptions(values + ("prompt" to text))

    /** Keeps the first [count] numbers of each embedding. */
    public fun dimensions(count: Int): EmbedOptions = EmbedOptions(values + ("dimensions" to count))

    /** Scales each embedding to length 1, if the model does not. */
    public fun normalize(): EmbedOptions = EmbedOptions(values + ("normalize" to true))

    /** Cuts off the end of a text that is too long, which otherwise gives a [ContextExceededException]. */
    public fun truncate(): EmbedOptions = EmbedOptions(values + ("truncate" to true))
}

/** A list of results, with what the model read of the texts. */
public class Results<T> internal constructor(
    private val items: List<T>,
    json: Json,
) : AbstractList<T>() {
    /** The tokens of all texts, with prompts and special tokens. */
    public val promptTokens: Int = json.int("prompt_tokens")

    /** For each text, in the order given, how many of its tokens were cut off. */
    public val truncated: List<Int> = json.list("truncated").map { (it as Long).toInt() }

    /** What you should know, such as that texts were cut. */
    public val notes: List<String> = json.list("notes").map { it as String }

    override val size: Int get() = items.size

    override fun get(index: Int): T = items[index]
}

/** The document at [index] has this [score]. Higher is better, on the model's own scale. */
public data class Ranked(
    val index: Int,
    val score: Float,
)

/**
 * A model that turns texts into vectors, or one that scores documents for a query.
 *
 * Any thread may use it, and calls take turns. They block, so keep them off the main thread.
 */
public class Embedder private constructor(
    json: Json,
    /** What kept [loadNpuElseTwin] from the NPU, if anything did. */
    public val npuFailure: PteroException?,
) : AutoCloseable {
    private val handle = json["handle"] as Long
    private val running = ConcurrentHashMap.newKeySet<Cancellation>()

    public val backend: Backend = backendNamed(json.text("backend"))

    /** Whether it is for [rerank], and not for [embed]. */
    public val isReranker: Boolean = json.text("task") == "rerank"

    /** The length of an embedding. */
    public val dimensions: Int = json.int("dimensions")

    /** The most tokens of one text, or of a query and a document together. */
    public val maxTokens: Int = json.int("max_tokens")

    /** The model's prompts, by name. */
    public val prompts: Map<String, String> = (json["prompts"] as Json).entries.associate { it.key as String to it.value as String }

    /** What the checks before loading found. */
    public val warnings: List<String> = json.list("warnings").map { it as String }

    /** An embedding for each text. Many at once are faster than one at a time. */
    @JvmOverloads
    public fun embed(
        texts: List<String>,
        options: EmbedOptions = EmbedOptions(),
    ): Results<FloatArray> {
        val reply = run("embed", options.values + ("input" to texts))
        val floats = ByteBuffer.wrap(Native.takeBytes(reply["bytes"] as Long)).order(ByteOrder.LITTLE_ENDIAN).asFloatBuffer()
        val count = reply.list("truncated").size
        return Results(List(count) { FloatArray(floats.capacity() / count).also { floats.get(it) } }, reply)
    }

    /** Scores each document for [query], and puts the best first. */
    @JvmOverloads
    public fun rerank(
        query: String,
        documents: List<String>,
        options: EmbedOptions = EmbedOptions(),
    ): Results<Ranked> {
        val reply = run("rerank", options.values + mapOf("query" to query, "documents" to documents))
        val results = reply.list("results").map { it as Json }
        return Results(results.map { Ranked(it.int("index"), it.double("score").toFloat()) }, reply)
    }

    /** Makes every call that is running or waiting throw a [PteroException]. */
    public fun cancel() {
        running.forEach { it.cancel() }
    }

    /** Cancels, and frees the model as soon as no call uses it. Later calls throw [ClosedException]. */
    override fun close() {
        Native.free(handle)
        cancel()
    }

    private fun run(
        name: String,
        request: Json,
    ): Json {
        val cancellation = Cancellation().also(running::add)
        try {
            return cancellation.use { flag ->
                Native.call(name, "call" to mapOf("embedder" to handle, "request" to request, "cancel" to flag)) as Json
            }
        } finally {
            running.remove(cancellation)
        }
    }

    public companion object {
        /** Loads [file] on the backend that it was made for, and never on another. */
        @JvmStatic
        @JvmOverloads
        public fun load(
            file: File,
            options: LoadOptions = LoadOptions(),
        ): Embedder = load(file, options, null)

        /** Loads [npuFile], or if that fails for any reason its twin, as [Model.loadNpuElseTwin] does. */
        @JvmStatic
        @JvmOverloads
        public fun loadNpuElseTwin(
            npuFile: File,
            twinFile: File = File(npuFile.path.removeSuffix(".pte") + ".cpu.pte"),
            options: LoadOptions = LoadOptions(),
        ): Embedder = npuElseTwin(npuFile, twinFile, options, ::load)

        private fun load(
            file: File,
            options: LoadOptions,
            npuFailure: PteroException?,
        ): Embedder {
            DspLibraries.prepare(file, options.values["qnn_sdk"] as String?)
            return Embedder(Native.call("load_embedder", "path" to file.path, "options" to options.values) as Json, npuFailure)
        }
    }
}
