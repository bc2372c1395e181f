package dev.ptero

import android.graphics.Bitmap
import org.junit.Assert.assertEquals
import org.junit.Assert.assertNotEquals
import org.junit.Assert.assertTrue
import org.junit.Test
import java.awt.image.BufferedImage
import java.io.File
import javax.imageio.ImageIO

/** With the toy `sighted.pte` in the working folder, whose probabilities depend on the picture. */
class PictureTest {
    private val file = File("sighted.pte")
    private val options = GenerationOptions().maxTiles(1).maxTokens(2).logprobs(1)
    private val colors = IntArray(6 * 4) { (0xFF shl 24) + it * 0x0A0307 }
    private val picture = Picture.fromPixels(6, 4, colors)

    @Test
    fun aFilePixelsAndABitmapGiveTheSameAnswer() {
        val image = BufferedImage(6, 4, BufferedImage.TYPE_INT_RGB).apply { setRGB(0, 0, 6, 4, colors, 0, 6) }
        val png = File("picture.png").also { ImageIO.write(image, "png", it) }
        Model.load(file).use { model ->
            fun seen(picture: Picture) = model.conversation().use { it.send("What?", listOf(picture), options).logprobs[0].logprob }
            val expected = seen(Picture.fromFile(png))
            assertEquals(expected, seen(picture), 0.0)
            Bitmap.Config.entries.forEach { assertEquals(expected, seen(Picture.fromBitmap(Bitmap(6, colors, it))), 0.0) }
            assertNotEquals(expected, seen(Picture.fromPixels(1, 1, PixelFormat.GREY, byteArrayOf(-1))), 0.0)
            assertFails<InvalidOptionException>("JPEG") { seen(Picture.fromBytes("no picture at all".toByteArray())) }
            assertFails<InvalidOptionException>("12") { seen(Picture.fromPixels(2, 2, PixelFormat.RGB, ByteArray(5))) }
        }
        val recycled = Bitmap(6, colors, Bitmap.Config.ARGB_8888).apply { recycle() }
        assertFails<InvalidOptionException>("recycled") { Picture.fromBitmap(recycled) }
        assertFails<InvalidOptionException>("Bitmap") { Picture.fromBitmap("text") }
    }

    @Test
    fun aConversationKeepsItsPictures() {
        Model.load(file).use { model ->
            assertTrue(model.takesPictures)
            val chat = model.conversation()
            chat.add(Message.user("What?", listOf(picture)))
            assertEquals(1, chat.reply(options).encodedTiles)
            assertEquals(listOf("What?" to 1, "Ok" to 0), chat.messages.map { it.text to it.pictures.size })
            chat.save(File("pictures.state"), options)
            val copies = listOf(model.conversation(chat.messages), model.restoreConversation(File("pictures.state")))
            val next = chat.send("And?", options)
            assertEquals(0, next.encodedTiles)
            copies.forEach { assertEquals(next.logprobs[0].logprob, it.send("And?", options).logprobs[0].logprob, 0.0) }
            chat.reset()
            assertTrue(chat.messages.isEmpty())
        }
    }
}
