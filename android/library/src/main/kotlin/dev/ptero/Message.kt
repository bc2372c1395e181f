package dev.ptero

/** Who speaks. */
public enum class Role { SYSTEM, USER, ASSISTANT, TOOL }

/** A part of a conversation. */
public class Message internal constructor(
    internal val json: Json,
    /** Its pictures, in their order. */
    public val pictures: List<Picture> = emptyList(),
) {
    public val role: Role = Role.valueOf(json.text("role").uppercase())
    public val text: String = json["content"] as? String ?: json.list("content").joinToString("") { (it as Json)["text"] as String? ?: "" }
    public val toolCalls: List<ToolCall> = json.list("tool_calls").map { ToolCall.of(it as Json) }

    override fun equals(other: Any?): Boolean = other is Message && other.json == json && other.pictures == pictures

    override fun hashCode(): Int = json.hashCode()

    override fun toString(): String = "$role: $text"

    public companion object {
        @JvmStatic
        public fun system(text: String): Message = Message(mapOf("role" to "system", "content" to text))

        @JvmStatic
        public fun user(text: String): Message = Message(mapOf("role" to "user", "content" to text))

        /** The model sees [pictures] before [text]. */
        @JvmStatic
        public fun user(
            text: String,
            pictures: List<Picture>,
        ): Message {
            if (pictures.isEmpty()) return user(text)
            val parts = pictures.map { mapOf("type" to "image") } + mapOf("type" to "text", "text" to text)
            return Message(mapOf("role" to "user", "content" to parts), pictures.toList())
        }

        @JvmStatic
        @JvmOverloads
        public fun assistant(
            text: String,
            toolCalls: List<ToolCall> = emptyList(),
        ): Message {
            val calls = if (toolCalls.isEmpty()) emptyMap() else mapOf("tool_calls" to toolCalls.map { it.json })
            return Message(mapOf("role" to "assistant", "content" to text) + calls)
        }

        /** What came of running [call]. */
        @JvmStatic
        public fun toolResult(
            call: ToolCall,
            text: String,
        ): Message = Message(mapOf("role" to "tool", "content" to text, "tool_call_id" to call.id, "name" to call.name))
    }
}
