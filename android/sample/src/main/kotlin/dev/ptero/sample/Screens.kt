package dev.ptero.sample

import android.content.Context
import android.graphics.ImageDecoder
import android.net.Uri
import androidx.activity.compose.rememberLauncherForActivityResult
import androidx.activity.result.PickVisualMediaRequest
import androidx.activity.result.contract.ActivityResultContracts.PickVisualMedia
import androidx.compose.foundation.layout.ColumnScope
import androidx.compose.foundation.layout.Row
import androidx.compose.foundation.layout.padding
import androidx.compose.foundation.lazy.LazyColumn
import androidx.compose.foundation.lazy.items
import androidx.compose.material3.Button
import androidx.compose.material3.MaterialTheme
import androidx.compose.material3.Text
import androidx.compose.material3.TextField
import androidx.compose.runtime.Composable
import androidx.compose.runtime.collectAsState
import androidx.compose.runtime.getValue
import androidx.compose.runtime.mutableStateOf
import androidx.compose.runtime.remember
import androidx.compose.runtime.rememberCoroutineScope
import androidx.compose.runtime.saveable.rememberSaveable
import androidx.compose.runtime.setValue
import androidx.compose.ui.Modifier
import androidx.compose.ui.platform.LocalContext
import androidx.compose.ui.unit.dp
import dev.ptero.Picture
import kotlinx.coroutines.Dispatchers
import kotlinx.coroutines.launch

@Composable
fun ColumnScope.ChatScreen(session: ChatSession) {
    val state by session.state.collectAsState()
    var draft by rememberSaveable { mutableStateOf("") }
    var picture by remember { mutableStateOf<Result<Picture>?>(null) }
    val context = LocalContext.current
    val scope = rememberCoroutineScope()
    val picker =
        rememberLauncherForActivityResult(PickVisualMedia()) { uri ->
            scope.launch(Dispatchers.IO) { picture = uri?.let { runCatching { readPicture(context, it) } } }
        }
    val send = {
        session.send(draft, picture?.getOrNull())
        draft = ""
        picture = null
    }

    Text(state.status, style = MaterialTheme.typography.labelSmall)
    LazyColumn(Modifier.weight(1f), reverseLayout = true) {
        items(state.lines.asReversed()) { Text(it, Modifier.padding(vertical = 8.dp)) }
    }
    Button({ picker.launch(PickVisualMediaRequest(PickVisualMedia.ImageOnly)) }) {
        Text(picture?.fold({ "Picture attached" }, { "That picture cannot be read" }) ?: "Attach a picture")
    }
    Row {
        TextField(draft, { draft = it }, Modifier.weight(1f))
        if (state.canSend) {
            Button(send, enabled = draft.isNotBlank()) { Text("Send") }
        } else {
            Button(session::stop) { Text("Stop") }
        }
    }
}

@Composable
fun SearchScreen(session: SearchSession) {
    val state by session.state.collectAsState()
    var query by rememberSaveable { mutableStateOf("") }
    Text(state.status, style = MaterialTheme.typography.labelSmall)
    TextField(query, { query = it.also(session::search) }, label = { Text("What are you looking for?") })
    LazyColumn {
        items(state.notes) { Text(it, Modifier.padding(vertical = 8.dp)) }
    }
}

/** A camera may save HEIC, which only the system can decode. */
private fun readPicture(
    context: Context,
    uri: Uri,
): Picture {
    val bitmap =
        ImageDecoder.decodeBitmap(ImageDecoder.createSource(context.contentResolver, uri)) { decoder, info, _ ->
            decoder.setTargetSampleSize(1 + maxOf(info.size.width, info.size.height) / 2048)
        }
    return Picture.fromBitmap(bitmap)
}
