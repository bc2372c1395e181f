package dev.ptero

import kotlinx.coroutines.flow.Flow
import java.io.File
import java.util.concurrent.ConcurrentHashMap
import java.util.concurrent.locks.ReentrantLock
import kotlin.concurrent.withLock

/** What runs a model. */
public enum class Backend {
    NPU,

    /** Qualcomm's emulator of the NPU, on an x86 machine. */
    EMULATOR,
    CPU,
}

internal fun backendNamed(name: String): Backend =
    when (name) {
        "cpu" -> Backend.CPU
        "qnn" -> Backend.NPU
        else -> Backend.EMULATOR
    }

/** [load] gets a file, the options that concern it, and the NPU's failure so far. */
internal fun <T> npuElseTwin(
    npuFile: File,
    twinFile: File,
    options: LoadOptions,
    load: (File, LoadOptions, PteroException?) -> T,
): T =
    try {
        load(npuFile, options.without("threads"), null)
    } catch (npuFailure: PteroException) {
        try {
            load(twinFile, options.without("performance", "qnn_sdk"), npuFailure)
        } catch (twinFailure: PteroException) {
            throw twinFailure.apply { addSuppressed(npuFailure) }
        }
    }

/** How closely this device repeats what the export saw. */
public class Selftest internal constructor(
    json: Json,
) {
    @get:JvmName("isOk")
    public val ok: Boolean = json["ok"] as Boolean

    /** What went wrong, if anything did. */
    public val failures: List<String> = json.list("failures").map { it as String }

    /** The KL divergence from the probabilities that the file records. 0 is the same, and NaN that nothing ran. */
    public val kl: Double = json.double("kl")

    /** The share of positions with the same likeliest token. */
    public val top1: Double = json.double("top1")
}

/**
 * A language model in a `.pte` file.
 *
 * Any thread may use it, and calls take turns. All but the flows, [cancel] and [close] block, so keep them off the main thread.
 */
public class Model private constructor(
    json: Json,
    npuFailure: PteroException?,
) : AutoCloseable {
    internal val handle = json["handle"] as Long
    private val turn = ReentrantLock(true)
    private val running = ConcurrentHashMap<Cancellation, Any>()
    private val conversations = ConcurrentHashMap.newKeySet<Long>()

    @Volatile
    private var isClosed = false

    public val backend: Backend = backendNamed(json.text("backend"))

    /** Why [backend] runs it, in words for a log. */
    public val backendReason: String =
        when {
            npuFailure != null -> "the twin runs on the CPU, as the NPU's file did not load: ${npuFailure.message}"
            backend == Backend.CPU -> "the file is made for the CPU"
            backend == Backend.NPU -> "the file loaded on the NPU"
            else -> "the file is made for the NPU, which Qualcomm's library emulates on this machine"
        }

    /** What kept [loadNpuElseTwin] or a [RemoteModel] from the NPU, if anything did. */
    public val npuFailure: PteroException? = npuFailure

    /** The most tokens that a prompt and its answer can have together. */
    public val contextLength: Int = json.int("context")

    /** Whether it can see a [Picture]. */
    public val takesPictures: Boolean = json["takes_pictures"] as Boolean

    /** The warnings and notes of the checks before loading. */
    public val warnings: List<String> = json.list("findings").map { it as String }

    /** Starts a conversation. Without a system prompt, the model's own applies. */
    @JvmOverloads
    public fun conversation(systemPrompt: String? = null): Conversation = conversation(listOfNotNull(systemPrompt?.let(Message::system)))

    /** Takes up a conversation where [messages] end. */
    public fun conversation(messages: List<Message>): Conversation =
        Picture.lend(messages.flatMap { it.pictures }) { pictures ->
            adopt(Native.call("new_chat", "messages" to messages.map { it.json }, "pictures" to pictures))
        }

    /** Reads what [Conversation.save] wrote, so that its tokens are not computed again. */
    public fun restoreConversation(file: File): Conversation =
        adopt(exclusively { Native.call("restore_chat", "model" to handle, "path" to file.path) })

    /** Continues [text] as it is, with no chat template. Reasoning stays in the text. */
    @JvmOverloads
    public fun complete(
        text: String,
        options: GenerationOptions = GenerationOptions(),
        listener: TokenListener? = null,
    ): Answer = complete(text, options, Cancellation(), listener)

    /** Like [complete], as a cold flow. Cancelling its collector stops the answer. */
    @JvmOverloads
    public fun streamCompletion(
        text: String,
        options: GenerationOptions = GenerationOptions(),
    ): Flow<Token> = tokenFlow { cancellation, listener -> complete(text, options, cancellation, listener) }

    /** How many tokens of the context [text] takes as a prompt for [complete]. */
    public fun countTokens(text: String): Int =
        (exclusively { Native.call("count_text", "model" to handle, "text" to text) } as Long).toInt()

    /** Stops every answer that is running or waiting. Each ends with [Stop.CANCELLED]. */
    public fun cancel() {
        running.keys.forEach { it.cancel() }
    }

    /** Cancels, and frees the model and its conversations as soon as no call uses them. Later calls throw [ClosedException]. */
    override fun close() {
        isClosed = true
        cancel()
        conversations.forEach(::release)
        Native.free(handle)
    }

    private fun complete(
        text: String,
        options: GenerationOptions,
        cancellation: Cancellation,
        listener: TokenListener?,
    ) = run(this, options.set("raw_prompt", text), cancellation) {
        Answer(Native.call("complete", "call" to it, listener = listener) as Json)
    }

    private fun adopt(chat: Any?): Conversation {
        conversations.add(chat as Long)
        if (isClosed) release(chat)
        return Conversation(this, chat)
    }

    internal fun release(chat: Long) {
        conversations.remove(chat)
        Native.free(chat)
    }

    internal fun cancel(owner: Any) {
        running.filterValues { it === owner }.keys.forEach { it.cancel() }
    }

    internal fun <T> exclusively(work: () -> T): T {
        check(!turn.isHeldByCurrentThread) { "a TokenListener must not call the model, except to cancel or close it" }
        return turn.withLock(work)
    }

    internal fun <T> run(
        owner: Any,
        options: GenerationOptions,
        cancellation: Cancellation = Cancellation(),
        work: (call: Json) -> T,
    ): T {
        running[cancellation] = owner
        try {
            if (isClosed) throw ClosedException("the model has been closed")
            return cancellation.use { flag ->
                exclusively { work(mapOf("model" to handle, "request" to options.values, "cancel" to flag)) }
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
        ): Model = load(file, options, null)

        /**
         * Loads [npuFile], or if that fails for any reason its twin, which runs on the CPU.
         * [backend] says which it was, and [backendReason] why. Each gets only the options that concern it.
         */
        @JvmStatic
        @JvmOverloads
        public fun loadNpuElseTwin(
            npuFile: File,
            twinFile: File = File(npuFile.path.removeSuffix(".pte") + ".cpu.pte"),
            options: LoadOptions = LoadOptions(),
        ): Model = npuElseTwin(npuFile, twinFile, options, ::load)

        /** Loads [file], runs the probe that its export stored, and frees it again, to see whether this device computes what it should. */
        @JvmStatic
        @JvmOverloads
        public fun selftest(
            file: File,
            options: LoadOptions = LoadOptions(),
        ): Selftest = Selftest(open("selftest", file, options))

        internal fun load(
            file: File,
            options: LoadOptions,
            npuFailure: PteroException?,
        ) = Model(open("load", file, options), npuFailure)

        private fun open(
            request: String,
            file: File,
            options: LoadOptions,
        ): Json {
            DspLibraries.prepare(file, options.values["qnn_sdk"] as String?)
            return Native.call(request, "path" to file.path, "options" to options.values) as Json
        }
    }
}
